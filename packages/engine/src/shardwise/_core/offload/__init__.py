"""Where state is kept off the device, for the whole run or for a while."""
