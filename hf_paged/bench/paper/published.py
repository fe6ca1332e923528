"""The paper's results (Kwon et al., SOSP 2023). They are printed beside ours, and nothing is computed from them."""

KV_HOLDING_TOKENS = {"orca-max": 20.4, "orca-pow2": 26.8, "orca-oracle": 38.2, "paged": 96.3}
BATCH_RATES = {"sharegpt": 2.0, "alpaca": 30.0}
MEAN_BATCH = {
    "sharegpt": {"orca-max": 7.00, "orca-pow2": 9.81, "orca-oracle": 13.62, "paged": 30.42},
    "alpaca": {"orca-max": 7.00, "orca-pow2": 43.24, "orca-oracle": 72.75, "paged": 132.44},
}
SHAREGPT_GAIN = {"static": "up to 22x", "orca-max": "2.7-8x", "orca-oracle": "1.7-2.7x"}
GAIN_OVER_ORACLE = {"1 sample": "1.3x", "6 beams": "2.3x", "prefix-80": "1.67x", "prefix-341": "3.58x", "chatbot": "2x"}
BLOCKS_SAVED = {
    ("alpaca", "samples"): "6.09 / 8.53 / 9.79",
    ("alpaca", "beams"): "37.56 / 53.13 / 55.16",
    ("sharegpt", "samples"): "16.2 to 30.5",
    ("sharegpt", "beams"): "44.3 to 66.3",
}
