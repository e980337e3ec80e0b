"""What the tests share: data that they make, and real processes under a deadline."""
