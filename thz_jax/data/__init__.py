"""The input pipeline: from a prepared TFDS dataset to augmented, padded batches."""
