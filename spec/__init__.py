"""The specification. Read the numbered lessons in order, and then tutorials/."""
