"""The local engine and the trainer on a GPU. It needs no network, LangChain or server."""
