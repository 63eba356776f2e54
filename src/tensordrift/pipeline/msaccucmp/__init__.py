"""What `tensordrift msaccucmp` needs beyond a comparison and a conversion."""
