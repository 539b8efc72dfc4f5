"""Text extraction from plain text, HTML, PDF and Word documents."""
