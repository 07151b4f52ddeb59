"""Reads files as people have them, and writes results safely.

An edge list or a file of ratings passes through these modules, in this order:

    text      decompresses and decodes the file, and cuts it into blocks of whole lines
    formats   recognises the header of a graph format, such as Matrix Market
    layout    finds the delimiter and the header row, and asks `columns` which columns to take
    parsing   splits each block into those columns, by the rules in `syntax`
    ids       turns the ids into integers, with the help of `dictionary` if they are names
    pairs     runs the steps above over the whole file
    mistakes  refuses a file that could be parsed, but probably does not mean what it says
    graphs    returns the result as a graph or as ratings
"""
