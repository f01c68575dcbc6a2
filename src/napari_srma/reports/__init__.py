"""Reports in HTML and PDF, figures and plots."""
