"""The decoder as a `.so` or `.pt2`, through AOTInductor."""
