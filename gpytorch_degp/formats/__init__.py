"""What earlier releases stored, as functions from an old dict to today's. Only this package knows version numbers."""
