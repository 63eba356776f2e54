"""The dumps of ATB, the Ascend Transformer Boost library: trees of .bin files, and statistic.csv."""
