name: napari-srma
# napari keys a dock by display_name from its menu, and by name from add_plugin_dock_widget.
# If the two differed, the menu would open a second copy of a docked panel.
display_name: napari-srma
categories: [Segmentation, IO]
contributions:
  commands:
    - id: napari-srma.read
      title: Open a slide or a saved result
      python_name: napari_srma.gui.plugin.reader:get_reader
    - id: napari-srma.write
      title: Export a tissue map
      python_name: napari_srma.gui.plugin.writer:write_labels
    - id: napari-srma.write_annotations
      title: Export annotations
      python_name: napari_srma.gui.plugin.writer:write_annotations
    - id: napari-srma.sample
      title: Open the colorectal sample
      python_name: napari_srma.gui.plugin.reader:read_sample
    - id: napari-srma.all_panels
      title: Open all panels as tabs
      python_name: napari_srma.gui.window.docks:AllPanelsEntry
    - id: napari-srma.segment
      title: Segment tissue
      python_name: napari_srma.gui.panels.segment.panel:SegmentPanel
    - id: napari-srma.annotate
      title: Annotate a slide, and train on the annotations
      python_name: napari_srma.gui.panels.annotate.panel:AnnotatePanel
    - id: napari-srma.cam
      title: Compare class activation maps
      python_name: napari_srma.gui.panels.cams.panel:CamPanel
    - id: napari-srma.evaluate
      title: Evaluate against ground truth
      python_name: napari_srma.gui.panels.evaluate.panel:EvaluatePanel
    - id: napari-srma.adapt
      title: Adapt a model to my slides
      python_name: napari_srma.gui.panels.adapt.panel:AdaptPanel
    - id: napari-srma.explore
      title: Explore how a model sees a slide
      python_name: napari_srma.gui.panels.explore.panel:ExplorePanel
    - id: napari-srma.measure
      title: Measure stroma, the tumour bed and its margin
      python_name: napari_srma.gui.panels.measure.panel:MeasurePanel
    - id: napari-srma.cohort
      title: Run a cohort of slides
      python_name: napari_srma.gui.panels.cohort.panel:CohortPanel
    - id: napari-srma.slides
      title: Review the slides of a study
      python_name: napari_srma.gui.panels.slides.panel:SlidesPanel
  readers:
    - command: napari-srma.read
      accepts_directories: true
      filename_patterns:
        ["*.svs", "*.ndpi", "*.mrxs", "*.scn", "*.bif", "*.dcm", "*.dicom", "*.vms", "*.vmu",
         "*.svslide", "*.czi", "*.avs", "*.tif", "*.tiff", "*.btf", "*.tf2", "*.tf8", "*.qptiff",
         "*.ptif", "*.ptiff", "*.zarr", "*.png", "*.jpg", "*.jpeg", "*.bmp", "*.webp", "*.jp2",
         # DICOM files are often named by a number or a UID.
         "*[0-9][0-9][0-9]",
         # Annotations, and the summary.json of a result.
         "*.geojson", "*.json", "*.xml", "*.annotations", "*.ndpa", "*.gz", "*.zip"]
  writers:
    - command: napari-srma.write
      display_name: Tissue map
      layer_types: [labels]
      filename_extensions: [.geojson, .ome.tif, .csv]
    - command: napari-srma.write_annotations
      display_name: Annotations for QuPath
      layer_types: [image]
      filename_extensions: [.geojson]
  sample_data:
    - command: napari-srma.sample
      key: colorectal
      display_name: Colorectal region
  widgets:
    - command: napari-srma.all_panels
      display_name: All panels
    - command: napari-srma.segment
      display_name: Segment
      tabify: true
    - command: napari-srma.measure
      display_name: Measure
      tabify: true
    - command: napari-srma.annotate
      display_name: Annotate
      tabify: true
    - command: napari-srma.evaluate
      display_name: Evaluate
      tabify: true
    - command: napari-srma.cam
      display_name: Compare CAMs
      tabify: true
    - command: napari-srma.adapt
      display_name: Adapt
      tabify: true
    - command: napari-srma.explore
      display_name: Explore
      tabify: true
    - command: napari-srma.cohort
      display_name: Cohort
      tabify: true
    - command: napari-srma.slides
      display_name: Slides
