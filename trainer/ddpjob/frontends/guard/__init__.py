"""The front end behind `ddpjob.protect`: exact recovery for a loop that the script has written itself.

The script wraps its loops in a guard, as in `for batch in guard(loader)`. After a fault it runs again from the top, and
these guarded loops lead it back to where it was. `nest.py` keeps track of the loops, `way_back.py` steers the resume,
and `notes.py` holds the state that the code on the way must see. `rewind/`, beside this package, finds a loop's item
again.
"""
