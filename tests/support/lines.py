"""Line numbers in reports."""


def line_of(path, mark):
    (number,) = [n for n, line in enumerate(path.read_text().splitlines(), 1) if mark in line]
    return f"{path.name}:{number}"
