"""The ops that gather rows by an index: jagged concat, split and slice, embeddings and sampled softmax."""
