"""Semi-naive evaluation of a recursive stratum, and the strategies that speed it up between rounds."""
