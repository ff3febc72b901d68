"""Jobs that draw any combination of options, and operators who do anything to them at any time.

They share workers and tables with the run's other jobs, but no name, queue or key. So the checks of those stay strict.
"""
