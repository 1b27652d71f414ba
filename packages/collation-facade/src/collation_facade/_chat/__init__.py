"""Tokenization of conversations for fine-tuning."""
