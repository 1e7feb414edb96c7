"""Arrays of any library: viewing, allocating and copying them."""
