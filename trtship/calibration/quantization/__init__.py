"""Post-training quantization: histograms, ranges, Q/DQ placement and insertion, GPTQ and the layer search."""
