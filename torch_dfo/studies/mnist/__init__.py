"""The experiment of Bayraktar's AWDO paper: a 400-25-10 net on handwritten digits."""
