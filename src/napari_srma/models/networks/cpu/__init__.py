"""Inference-only versions of the ResNets for a CPU, in float32 and int8."""
