"""How ONNX's operators shard, and ONNX's multi-device annotations."""
