"""What `grouped_mm` and `grouped_mm_list` share: the checks of their options, the reference and the backward."""
