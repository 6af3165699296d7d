"""The checker of each exercise. It takes a source of random numbers, and then the student's functions.

A checker tests the property that its exercise is about, on inputs that the student has not seen. Where it
can, it takes the right value from a run, or from playing the problem through, and not from a formula.
"""
