"""The data of `meshwright train`: from files, through records, to rows of tokens."""
