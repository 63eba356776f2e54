"""From measurements to verdicts. It reads the `tensors` table and nothing else, so a stored run can be judged again."""
