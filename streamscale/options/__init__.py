"""Options: each is declared once as a dataclass field, validated once, and then immutable."""
