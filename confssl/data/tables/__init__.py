"""Tables of measured configurations: reading, type inference, column roles and sampling."""
