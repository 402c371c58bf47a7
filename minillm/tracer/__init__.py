"""`minillm.trace`. Start at trace.py: frames.py names the tensors, flow.py follows their axes, and table.py prints."""
