"""What `redirect()` changes in torch. The modules here are imported only once torch has been."""
