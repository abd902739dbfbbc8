"""What a model learns about its inputs before it trains, and the batch that it reads."""
