"""References, generators and assertions that the tests, benchmarks and stress tests share."""
