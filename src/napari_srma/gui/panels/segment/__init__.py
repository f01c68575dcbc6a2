"""The Segment panel: segmenting, viewing, correcting and saving a tissue map."""
