"""Write a file again in another format."""
