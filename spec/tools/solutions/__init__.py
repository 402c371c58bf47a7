"""Three solutions of the exercises, and mistakes in them. All are model-written, without sight of the grader."""
