"""What serves only programs and files that were written for earlier releases."""
