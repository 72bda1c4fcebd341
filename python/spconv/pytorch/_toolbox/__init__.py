"""Operations beyond spconv's: points, cells, unpooling, given output sites and samples."""
