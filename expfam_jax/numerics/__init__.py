"""Special functions, small linear algebra and random draws. Nothing here knows of families."""
