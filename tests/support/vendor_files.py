"""Small slides in scanners' and converters' formats."""

import math
import struct
from itertools import product

import cv2
import imagecodecs
import numpy as np
import tifffile
import zarr
from pydicom import Dataset, FileMetaDataset, encaps, uid

from napari_srma.core.grid import Grid

TILE_PX = 64


def make_tissue(height, width, seed=0):
    """Make a pink and purple image with detail at several scales, and some glass."""
    random = np.random.default_rng(seed)
    density = sum(
        cv2.resize(random.normal(size=(height // side + 2, width // side + 2)), (width, height))
        for side in (4, 12, 40)
    )
    return (245 * np.exp(-(density[..., None] + 1.2).clip(0) * (0.2, 0.5, 0.25))).astype(np.uint8)


def blur_image(rgb, sigma):
    return cv2.GaussianBlur(rgb, (0, 0), sigma) if sigma else rgb


def downsample_image(rgb, step):
    size = rgb.shape[1] // step, rgb.shape[0] // step
    return cv2.resize(rgb[: size[1] * step, : size[0] * step], size, interpolation=cv2.INTER_AREA)


def pad_to_tiles(rgb):
    return np.pad(rgb, [(0, -length % TILE_PX) for length in rgb.shape[:2]] + [(0, 0)])


def compute_read_error(slide, expected, step=1):
    """Return the mean absolute difference of the slide at `step` from the image `expected`."""
    assert slide.size == expected.shape[1::-1]
    expected, unreadable = downsample_image(expected, step), []
    actual = slide.read(Grid(0, 0, step, expected.shape[:2]), unreadable)
    assert not unreadable
    return np.abs(actual.astype(int) - expected).mean()


def write_pages(path, pages, **options):
    """Write each `(pixels, mpp, page_options)` as a page of a TIFF without other metadata."""
    with tifffile.TiffWriter(path) as tiff:
        for pixels, mpp, page_options in pages:
            tags = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "centimeter"} if mpp else {}
            tags |= {"tile": (TILE_PX, TILE_PX), "metadata": None}
            tiff.write(pixels, **tags | options | page_options)
    return path


def write_ome_tiff(path, images, **options):
    """Write each `(pixels, mpp, metadata)` as an OME image."""
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for pixels, mpp, metadata in images:
            spacing = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
            defaults = {"photometric": "rgb", "tile": (TILE_PX, TILE_PX)}
            tiff.write(pixels, metadata=spacing | metadata, **defaults | options)
    return path


def write_ome_zarr(path, images):
    """Write each `(pixels, mpp, name)` as bioformats2raw does. `pixels` is (z, y, x, 3)."""
    root = zarr.open_group(path, mode="w", zarr_format=2)
    for index, (pixels, mpp, name) in enumerate(images):
        group = root.create_group(str(index))
        group["0"] = pixels.transpose(3, 0, 1, 2)
        unit = {"unit": "micrometer"} if mpp else {}
        axes = [{"name": "c"}, {"name": "z"}, {"name": "y", **unit}, {"name": "x", **unit}]
        scale = [{"type": "scale", "scale": [1, 1, mpp or 1, mpp or 1]}]
        datasets = [{"path": "0", "coordinateTransformations": scale}]
        group.attrs["multiscales"] = [{"name": name, "axes": axes, "datasets": datasets}]
    return path


def _create_dataset(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def encode_jpeg(tile, **options):
    return imagecodecs.jpeg8_encode(tile, level=95, **options)


def write_dicom_level(
    path, planes, spacing_um=(0.5, 0.5), encode=encode_jpeg, syntax=uid.JPEGBaseline8Bit, **tags
):
    """Write focal `planes` as one file. `spacing_um` is (x, y). `encode=None` is raw."""
    height, width, _ = planes[0].shape
    positions = list(
        product(range(len(planes)), range(0, height, TILE_PX), range(0, width, TILE_PX))
    )
    if tags.get("DimensionOrganizationType") == "TILED_SPARSE":
        positions.reverse()
        frame_positions = [
            _create_dataset(
                ColumnPositionInTotalImagePixelMatrix=x + 1,
                RowPositionInTotalImagePixelMatrix=y + 1,
                ZOffsetInSlideCoordinateSystem=z,
            )
            for z, y, x in positions
        ]
        tags["PerFrameFunctionalGroupsSequence"] = [
            _create_dataset(PlanePositionSlideSequence=[position]) for position in frame_positions
        ]
    planes = list(map(pad_to_tiles, planes))
    tiles = [planes[z][y : y + TILE_PX, x : x + TILE_PX].copy() for z, y, x in positions]
    measures = _create_dataset(PixelSpacing=[spacing_um[1] / 1000, spacing_um[0] / 1000])
    optical_path = _create_dataset(ObjectiveLensPower=20)
    if profile := tags.pop("ICCProfile", None):
        optical_path.ICCProfile = profile
    dataset = _create_dataset(
        ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID="1.2.3",
        DimensionOrganizationType="TILED_FULL",
        SamplesPerPixel=3,
        PhotometricInterpretation="YBR_FULL_422",
        PlanarConfiguration=0,
        NumberOfFrames=len(tiles),
        Rows=TILE_PX,
        Columns=TILE_PX,
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
        PixelRepresentation=0,
        TotalPixelMatrixColumns=width,
        TotalPixelMatrixRows=height,
        TotalPixelMatrixFocalPlanes=len(planes),
        OpticalPathSequence=[optical_path],
        SharedFunctionalGroupsSequence=[_create_dataset(PixelMeasuresSequence=[measures])],
    )
    dataset.update(tags)
    if encode:
        dataset.PixelData = encaps.encapsulate([bytes(encode(tile)) for tile in tiles])
    else:
        dataset.PixelData = np.array(tiles).tobytes()
    dataset["PixelData"].VR = "OB"
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def _pack_segment(name, body):
    length = 32 * math.ceil(len(body) / 32)
    return struct.pack("<16sqq", name, length, len(body)) + body.ljust(length, b"\0")


def write_czi(path, subblocks, is_jpeg_xr=True):
    """Write each `(pixels, downsample, position)` at 0.5 µm/px. `position` maps X, Y, S and Z."""
    body, entries, header_length = b"", [], 32 + 512
    for index, (pixels, downsample, position) in enumerate(subblocks):
        stored = {"X": pixels.shape[1], "Y": pixels.shape[0]}
        pixel_type = 0 if pixels.ndim == 2 else {1: 3, 2: 4}[pixels.itemsize]
        starts = {"X": 0, "Y": 0, "C": 0, "Z": 0, "S": 0, "M": index} | position
        fields = pixel_type, header_length + len(body), 0, 4 * is_jpeg_xr, downsample > 1
        entry = struct.pack("<2siqiiB5xi", b"DV", *fields, len(starts))
        for axis, start in starts.items():
            length = stored[axis] * downsample if axis in stored else 1
            entry += struct.pack("<4siifi", axis.encode(), start, length, 0, stored.get(axis, 1))
        data = imagecodecs.jpegxr_encode(pixels) if is_jpeg_xr else pixels[..., ::-1].tobytes()
        header = (struct.pack("<iiq", 0, 0, len(data)) + entry).ljust(256, b"\0")
        body += _pack_segment(b"ZISRAWSUBBLOCK", header + data)
        entries.append(entry)
    distances = "".join(f'<Distance Id="{axis}"><Value>5e-07</Value></Distance>' for axis in "XY")
    xml = (
        f"<ImageDocument><Metadata><Scaling><Items>{distances}</Items></Scaling><Information>"
        "<Instrument><Objectives><Objective><NominalMagnification>10</NominalMagnification>"
        "</Objective></Objectives></Instrument></Information></Metadata></ImageDocument>"
    ).encode()
    metadata = _pack_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    index = _pack_segment(
        b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries)
    )
    offset = header_length + len(body)
    file_header = struct.pack("<ii44xqq444x", 1, 0, offset + len(metadata), offset)
    path.write_bytes(_pack_segment(b"ZISRAWFILE", file_header) + body + metadata + index)
    return path


def write_ventana_bif(path, rgb, overlap_px):
    """Write two tiles side by side, whose joint has the direction that OpenSlide refuses."""
    scan = b'<Metadata><iScan Magnification="20" ScanRes="0.465"/></Metadata>'
    stitching = (
        '<EncodeInfo><SlideStitchInfo><ImageInfo AOIScanned="1" NumRows="1" NumCols="2" '
        f'Width="{TILE_PX}" Height="{TILE_PX}" Pos-X="0" Pos-Y="0"><TileJointInfo Confidence="99" '
        f'Direction="LEFT" Tile1="1" Tile2="2" OverlapX="{overlap_px}" OverlapY="0"/></ImageInfo>'
        '</SlideStitchInfo><AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin></EncodeInfo>'
    ).encode()
    pages = [
        (pixels, None, {"description": description, "extratags": [(700, 1, len(xml), xml)]})
        for pixels, description, xml in [
            (make_tissue(96, 32, 9), "Label_Image", scan),
            (rgb, "level=0 mag=20 quality=90", stitching),
        ]
    ]
    return write_pages(path, pages, software="ScanOutputManager")


def write_leica_scn(path, scans):
    """Write an overview, and each `(pixels, objective)` at 10 / `objective` µm/px."""
    images, pages = "", []
    for index, (pixels, objective) in enumerate([(make_tissue(128, 64, 9), 0.5), *scans]):
        height, width, _ = pixels.shape
        size, pixel_nm = f'sizeX="{width}" sizeY="{height}"', round(10_000 / objective)
        images += (
            f'<image name="image"><pixels {size}><dimension {size} r="0" ifd="{index}"/></pixels>'
            f'<view sizeX="{width * pixel_nm}" sizeY="{height * pixel_nm}" offsetX="{index}" '
            f'offsetY="0"/><scanSettings><objectiveSettings><objective>{objective}</objective>'
            "</objectiveSettings><illuminationSettings><numericalAperture>0.4</numericalAperture>"
            "<illuminationSource>brightfield</illuminationSource></illuminationSettings>"
            "</scanSettings></image>"
        )
        pages.append((pixels, None, {}))
    pages[0][2]["description"] = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="1280000" sizeY="2560000">{images}</collection></scn>'
    )
    return write_pages(path, pages)
