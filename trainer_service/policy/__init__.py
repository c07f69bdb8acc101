"""The policy network, and its export to ONNX.

Axes: B batch, H hidden units, M memory size, Q sequences, K continuous actions, D discrete
branches, C choices of all branches together, A = K + D.
"""
