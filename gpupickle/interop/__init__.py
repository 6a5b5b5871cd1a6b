"""Work inside other people's code: their save and load calls, and their picklers."""
