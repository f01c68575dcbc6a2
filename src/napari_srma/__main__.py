from napari_srma.cli.main import main

main()
