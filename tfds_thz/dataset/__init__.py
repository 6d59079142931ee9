"""The TFDS dataset. No other part of `tfds_thz` imports TFDS."""
