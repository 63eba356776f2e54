"""Converting a dump into plain files: list its tensors, split them by size, write them, and record what was written."""
