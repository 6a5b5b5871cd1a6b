"""The scopes and the models in which a request for a GPU gets another device."""
