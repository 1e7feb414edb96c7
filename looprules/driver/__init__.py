"""The entry points that join the other packages: schedule, build, explain and tune."""
