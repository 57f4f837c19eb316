"""The tensor language. Its calls only describe a computation: `collect` turns them into a graph."""
