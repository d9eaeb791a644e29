"""What every other part uses: errors, types, and checks of arguments."""
