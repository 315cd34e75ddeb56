"""The instructions of `nki.isa`, one module for each engine.

Each checks its operands, issues itself to the trace, and then computes, unless only shapes are
being traced.
"""
