"""What every part needs: errors, the checks of arguments, and the rules for dtypes."""
