"""What clients order, from files that any tool has classified: rasters, outlines and a check.

`batch` runs a product over files, `survey` is one file with its surroundings, and each of `raster`,
`footprints`, `trees` and `qa` is a product.
"""
