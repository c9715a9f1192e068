"""Sums and integrals of exp(g) over a range of numbers, wherever in it the mass lies.

`survey` finds the mass and says how far out it could reach. `march` then goes outward from there,
panel by panel, with the step control of an ODE solver. All is written for one integrand; under
`vmap`, a loop runs as long as its slowest member needs.
"""
