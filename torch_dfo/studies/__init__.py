"""The papers' experiments, with their data and plots. The library never imports them."""
