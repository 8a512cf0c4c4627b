"""Run PyTorch code on tensors that hold no data, and record the graph of what it did."""
